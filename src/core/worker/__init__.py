"""What runs beside the model, perhaps under another interpreter and an older torch.

Import only the standard library, pluggy and torch here; anything else must be optional.
"""
