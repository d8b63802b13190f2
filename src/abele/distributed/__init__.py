"""Jobs of several processes, on one machine or many."""

from abele.distributed.job import Job, Seat, current_job, job_of, joined, seat

__all__ = ["Job", "Seat", "current_job", "job_of", "joined", "seat"]
