"""Evaluation of a model on a bank's labelled rows.

`accumulator` computes the values of `results` from batches of scores, and `report` turns them into report blocks.
Neither reads a table nor writes an output file.
"""
