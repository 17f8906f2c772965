"""The text format of both IRs, which dumps print and `tc.parse` reads. See docs/text.md.

Printing, from the top down:

    printing       graphs and modules of loops, statement by statement
    expressions    indices and scalar expressions
    values         names, types and attributes
    lines          indentation and line breaks
    legend         the key that a dump can start with
    listing        syntax colouring

Parsing, from the bottom up:

    syntax         text to statements and syntax trees
    reading        syntax trees to sizes, indices, expressions, types and attributes
    statements     the parts of statements that the next three share
    graphs         statements to a graph
    steps          statements to a module's slots and steps
    modules        statements to a module of loops
"""
