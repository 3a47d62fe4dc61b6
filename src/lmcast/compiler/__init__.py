"""The compiler: its options, its stages in order, and the C toolchain behind them."""
