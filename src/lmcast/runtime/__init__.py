"""Running a bundle: blocks, scheduling, sampling and the `Model`. It needs none of the compiler."""
