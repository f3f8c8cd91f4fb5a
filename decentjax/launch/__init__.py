"""What `decentjax launch` does: start, watch and restart the processes of a job."""

from decentjax.launch._launch import Options, launch
