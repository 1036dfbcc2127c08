"""Real jobs: downloaded models, converted by the standard tools with their default settings.

Nothing is planted, and nothing here imports tracediff, so a job's score is independent of the tool that it
tests. Each part is built on first use, under $TRACEDIFF_MODELS (default ~/.cache/tracediff-models):

    jobs/MODEL/float.onnx                   unless real_models.py already has this model
    jobs/MODEL/CONVERSION.onnx              the candidates
    jobs/MODEL/SAMPLES/inputs/NN.npz        to compare on, keyed by input name
    jobs/MODEL/SAMPLES/fresh/NN.npz         only to score on
    jobs/MODEL/SAMPLES/calibration/NN.npz   for static quantization

The Whisper and Piper jobs need the espeak-ng program.
"""

from .preparing import PreparedJob, prepare_job
from .scoring import Score
from .table import JOBS, Job

__all__ = ["JOBS", "Job", "PreparedJob", "Score", "prepare_job"]
