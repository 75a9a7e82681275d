from classifier_plans import plan_for, planning_project  # noqa: F401
