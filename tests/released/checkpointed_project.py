"""A project's module. The stored checkpoints name these, so nothing here may be renamed."""

import functools

import asyncluster
from asyncluster.compat import parl


@asyncluster.remote_class(n_cpu=0)
class Counter:
    def __init__(self, count=0):
        self.count = count

    def add(self, amount):
        self.count += amount
        return self.count


@parl.remote_class
class Legacy:
    def double(self, number):
        return 2 * number


@functools.cache
def square(number):
    return number * number
