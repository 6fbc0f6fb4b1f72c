"""The ServerApp that the launcher starts. It also runs the studies, which no app bundle holds."""

from experiments.jobs import JOBS
from server.app import server_app

app = server_app(JOBS)
