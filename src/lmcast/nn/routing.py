"""The settings by which a mixture of experts chooses and weights each row's experts."""

from dataclasses import dataclass
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Routing:
    """How a layer picks `active` of its `count` experts for each row."""

    count: int
    active: int
    scores: Literal["softmax", "sigmoid"] = "softmax"  # turns the router's logits into weights
    normalises: bool = True  # whether the chosen weights are divided by their sum
    epsilon: float = 0.0  # added to that sum, if the scores are sigmoids
    scale: float = 1.0  # multiplies the weights last
    groups: int = 1  # see `ir.experts.Route`
    kept_groups: int = 1

    @classmethod
    def of(cls, config: object, count: str, active: str, **settings: Any) -> Self:
        """Read the two counts from a config's fields of these names, or raise ValueError."""
        total, chosen = getattr(config, count), getattr(config, active)
        if not (total and chosen):
            missing = active if total else count
            raise ValueError(f"{missing} is missing, which a mixture of experts needs")
        if chosen > total:
            raise ValueError(f"{active} is {chosen}, but {count} is only {total}")
        return cls(total, chosen, **settings)

    @classmethod
    def grouped(cls, config: Any) -> Self:
        """Read DeepSeek-V3's routing, which has sigmoids and groups, or raise ValueError."""
        routing = cls.of(
            config,
            "n_routed_experts",
            "num_experts_per_tok",
            scores="sigmoid",
            normalises=config.norm_topk_prob,
            epsilon=1e-20,
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            kept_groups=config.topk_group,
        )
        groups, kept = routing.groups, routing.kept_groups
        size, rest = divmod(routing.count, groups)
        if rest or size < 2:
            raise ValueError("n_group must divide n_routed_experts into groups of two or more")
        if kept > groups:
            raise ValueError(f"topk_group is {kept}, but n_group is only {groups}")
        if routing.active > size * kept:
            raise ValueError("num_experts_per_tok is more than the experts in topk_group groups")
        return routing
