"""The ONNX importer, which turns a model into a `Graph` by calling the builder's functions.

Start at `importer.from_onnx`. It reads the file (loading.py), picks the nodes to import (model.py),
works out the inputs' types (inputs.py), and hands each node to translation.py. That takes one of
three ways, by what the node reads:

- Only constants: it is evaluated now (constants.py).
- Constants and dynamic sizes: it is evaluated symbolically (size_arithmetic.py).
- A value of the graph: its converter adds ops to the graph. call.py says what a converter is, and
  operators.py and the modules beside it hold them. An op with no converter is translated from the
  nodes by which ONNX defines it (bodies.py).

branches.py and loops.py convert the nodes with subgraphs, and containers.py those on sequences.
survey.py goes on past a node that is refused, so that obstacles.py can name all such nodes at once.
Most models are imported without `import onnx`, which is slow: see protos.py.
"""
