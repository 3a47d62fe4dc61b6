"""A profile as tables: for prefill and for decode, each kernel's time and rates."""

from collections.abc import Iterator

from lmcast.runtime.profile import Profile


def profile_lines(profile: Profile) -> Iterator[str]:
    for phase, kernels in profile.phases().items():
        total = sum(kernel.seconds for kernel in kernels.values())
        yield f"{phase}: {total * 1e3:.1f} ms in kernels"
        yield f"       ms  share  launches    GB/s  GMAC/s  {'kernel':<22}  ops"
        for (name, ops), kernel in sorted(kernels.items(), key=lambda item: -item[1].seconds):
            rates = (
                f"{work / kernel.seconds / 1e9:7.1f}" if work else f"{'-':>7}"
                for work in (kernel.bytes, kernel.macs)
            )
            times = f"{kernel.seconds * 1e3:9.2f} {kernel.seconds / total:6.1%} {kernel.launches:9}"
            yield f"{times} {' '.join(rates)}  {name:<22}  {ops}"
