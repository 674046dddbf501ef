"""`make gpu`: check and time luxpy on a GPU, and write one report. On a CPU it rehearses that at small sizes.

`plan` lists the parts, `runner` gives each a process and a time limit, and `part` is what a part's own code uses.
The other files are the parts.
"""
