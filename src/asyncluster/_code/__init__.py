"""Getting the user's modules and files to the jobs.

A job that can see its creator's folders uses them as they are. Any other gets a bundle.
A submitted run and its actors always take their modules from the bundle, so that later edits miss them.
"""
