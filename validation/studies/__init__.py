"""The studies of `dpxfin reproduce` and `dpxfin validate`. Each has a `run(context) -> StudyResult`."""
