"""Getting the user's modules and files to the jobs.

A job that can see its creator's folders uses them as they are. Any other gets a bundle.
"""
