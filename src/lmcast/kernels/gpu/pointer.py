"""Places in the GPU's memory. WGSL has no pointer arithmetic, so one is an array and an index."""

from dataclasses import dataclass, replace

from lmcast.kernels.language.expression import U32, Expr, Operand, Type


@dataclass(frozen=True)
class Pointer:
    """A place in an array of words, which holds values of the type `element` from there on."""

    array: Expr
    element: Type = U32
    offset: Operand = 0

    def __add__(self, words: Operand) -> "Pointer":
        return replace(self, offset=self.offset + words)

    def __getitem__(self, index: Operand) -> Expr:
        """Return the value `index` words further on. `WorkGroup.set` can assign to it."""
        return self.value_of(self.array[self.offset + index])

    def pointing_to(self, element: Type) -> "Pointer":
        return replace(self, element=element)

    def value_of(self, word: Expr) -> Expr:
        return word if self.element == U32 else word.bits_as(self.element)
