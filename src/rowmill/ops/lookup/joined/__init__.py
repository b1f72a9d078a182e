"""One lookup in many separate tables, for models that have an embedding module for each field.

The weights stay the parameters that they are. The forward pass is one native call, the backward
pass one for each width, and a rowmill optimizer's step takes the result as one gradient.
"""

from rowmill.ops.lookup.joined.fields import LookupField
from rowmill.ops.lookup.joined.lookup import JoinedLookup, suits_joining
from rowmill.ops.lookup.joined.plan import ID_DTYPES

__all__ = ["ID_DTYPES", "JoinedLookup", "LookupField", "suits_joining"]
