"""lmcast beside llama.cpp and ONNX Runtime GenAI. Run `python -m benchmarks --help`."""
