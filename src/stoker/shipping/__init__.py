"""Getting a model to other programs: ONNX graphs, and the Hugging Face hub."""
