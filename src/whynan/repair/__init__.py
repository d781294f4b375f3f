"""Auditing a model for half precision, and repairing it with power-of-two scales and float32 islands."""

from whynan.repair.auditing import audit
from whynan.repair.bench import NoPlanError
from whynan.repair.fixing import fix, plan_for_step
from whynan.repair.plan import Plan

__all__ = ["NoPlanError", "Plan", "audit", "fix", "plan_for_step"]
