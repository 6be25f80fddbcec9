"""Each role in a Ray actor of its own.

Nothing else imports Ray. A module here that does so at its top is imported only once `launcher` has set it up.
"""
