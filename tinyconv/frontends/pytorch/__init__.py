"""The PyTorch importer, which turns a module into a `Graph`. Importing this package imports torch.

`importer.from_torch` is the entry, and goes through these steps:

    exporting     runs `torch.export`, while it watches for what an export would lose:
                  conditions on sizes (`size_tracing`), state in Python (`attributes`), and
                  dealings with autograd (`gradients`); `broadcasting` keeps sizes apart
    guards        reads the conditions on sizes from a program that was exported elsewhere
    lowering      removes in-place ops, decomposes unknown ones, and refuses what is left
    folding       sorts the nodes into constants, which torch computes, and ops to translate
    state         finds the buffers that carry over from one call to the next
    translation   builds the graph, with the converters in `aten`, `quantized` and `sequences`,
                  torch's dtypes (`promotion`) and its dynamic sizes (`symbols`)
    cross_check   runs the module beside its export, if the trace can have missed something

`exported` and `effects` answer questions about an exported program and about single ops.
`evaluation` runs an exported program as the reference for `tc.compare`.
"""
