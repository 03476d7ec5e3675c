from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class OneDagAuthManager(SimpleAuthManager):
    """The simple manager has no rules for single DAGs. Here the user "guest" can read only "pages"."""

    def is_authorized_dag(self, *, user, details=None, **more):
        if user.username == "guest" and details and details.id not in (None, "pages"):
            return False
        return super().is_authorized_dag(user=user, details=details, **more)
