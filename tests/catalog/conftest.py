from hub import hub_fixture  # noqa: F401
