"""The ONNX importer. Importing this package imports onnx."""
