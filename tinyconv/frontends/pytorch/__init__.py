"""The PyTorch importer, which turns a module into a `Graph`. Importing this package imports torch.

`importer.from_torch` is the entry, and goes through these steps:

    exporting     runs `torch.export`, while it watches for what an export would lose:
                  conditions on sizes (`size_tracing`), state in Python (`attributes`), and
                  dealings with autograd (`gradients`). `broadcasting` keeps sizes apart.
                  `branching` and `substitutes` get it past sizes from the data, and `failures`
                  explains what still stops it
    guards        reads the conditions on sizes from a program that was exported elsewhere
    lowering      removes in-place ops, decomposes unknown ones, and sorts the nodes into constants,
                  which torch computes (`folding`), buffers that carry over (`state`) and the rest
    programs      builds the graph, with its branches and loops (`regions`), or lists `obstacles`
    translation   does so for one op, with the converters in `aten`, `quantized` and `sequences`,
                  torch's dtypes (`promotion`), its dynamic sizes (`symbols`), and the numbers that
                  it takes from the data (`scalars`)
    cross_check   runs the module beside its export, if the trace can have missed something

All the while, `quiet` keeps torch's own output off the terminal.
`exported` and `effects` answer questions about an exported program and about single ops.
`evaluation` runs an exported program as the reference for `tc.compare`.
"""
