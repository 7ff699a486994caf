"""What any plugin may build on. The built-in ones use nothing else of the harness.

`families`, `options` and `results` import no torch, so a plugin's entry module may use them.
"""
