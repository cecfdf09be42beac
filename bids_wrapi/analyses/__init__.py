"""The analyses, one module each: computation, record, output files, sentences and report section.

To add one, subclass `base.Analysis` in a new module and list it in `registry.ANALYSES`.
`pipeline` computes the analyses of that list, and `outputs` writes and renders them.
"""
