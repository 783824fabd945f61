"""What a lost name does is tested with TensorFlow's, in the same processes."""

from private_names import missing_in, unlisted_overrides


def test_the_listed_names_are_present_and_cover_the_overrides(job):
    def check():
        import roundel.keras  # noqa: F401

        return missing_in("keras"), unlisted_overrides("keras")

    assert job.run(check) == [({}, set())] * 2
