"""Whole scripts of training and evaluation, each run with Poptile and with eager PyTorch.

A script is a seeded sequence of what programs do between calls: scheduler steps, edits of weights,
freezes, swapped layers, saves and detaches. Two executors share its module.
"""
