"""Jobs that train one model through an object store, and may come and go."""

from decentjax.islands._island import Island
from decentjax.islands._joining import Resumed
from decentjax.islands._log import RUN_FILE
from decentjax.islands._reader import read_model
from decentjax.islands._status import status
