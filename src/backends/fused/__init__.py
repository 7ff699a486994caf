"""Denoisers rewritten by hand, from Triton kernels and the libraries' products and attention.

Activations are matrices with a row for each token and sample, token by token: row `r` is token
`r // batch` of sample `r % batch`. Text and image tokens are then two plain ranges of rows, which
separate matrix products can write, at any batch size.
"""
