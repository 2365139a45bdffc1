"""What differs between releases of transformers, from 4.57 on.

Importing this refuses an older release, so it comes before any other import from transformers.
"""

import transformers
from packaging.version import Version

OLDEST = "4.57"

if Version(transformers.__version__).release < Version(OLDEST).release:
    raise ImportError(
        f"attnd.hf needs transformers {OLDEST} or later, and {transformers.__version__} is "
        f"installed: pip install 'transformers>={OLDEST}'"
    )
