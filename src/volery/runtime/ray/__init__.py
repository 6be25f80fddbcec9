"""Each role in a Ray actor of its own. Nothing else imports Ray, and this imports it only through `launcher`."""
