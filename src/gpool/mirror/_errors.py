"""The mirror's own errors, and its warning. Each message gives the remedy."""

from .. import Error


class MirrorError(Error):
    """Going on would give a wrong copy, or destroy something. Nothing has been skipped."""


class DriftError(MirrorError):
    """A change does not fit the copy's rows. The next run loads that table again."""


class Conflict(MirrorError):
    """Another transaction in the target was in the way. The run starts again by itself."""


class MirrorWarning(UserWarning):
    """The copy is not quite what its source is, or keeps something that its source has lost."""
