"""`volery translate`: reading two sets of pictures, training a translator on them, and applying it."""
