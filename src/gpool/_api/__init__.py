"""The contracts that `import gpool` offers: protocols, errors and records.

Every other package stands on these, so they import nothing of gpool's but its rows.
"""
