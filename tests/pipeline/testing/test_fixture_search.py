"""A unittest class keeps all its fixtures, although most of what it inherits is not searched."""


def test_fixtures_are_found_wherever_the_class_has_them_from(sandbox):
    suite = """
        import pytest, unittest

        def noting(name):
            return pytest.fixture(autouse=True)(lambda self: used.append(name))

        used = []
        unittest.TestCase.added = noting("added")

        class Mixin:
            inherited = noting("inherited")

        class TestIt(unittest.TestCase, Mixin):
            own = noting("own")
            assertLogs = noting("overriding")

            def test_it(self):
                assert sorted(used) == ["added", "inherited", "overriding", "own"]
    """
    assert sandbox.write({"test_a.py": suite}).run().states == {"test_a.py::TestIt::test_it": "passed"}


def test_stock_methods_are_not_searched(sandbox):
    suite = """
        import unittest

        asked = set()

        class Watching(type):
            def __getattribute__(cls, name):
                asked.add(name)
                return super().__getattribute__(name)

        class TestIt(unittest.TestCase, metaclass=Watching):
            helper = None

            def test_it(self):
                assert asked & {"helper", "assertAlmostEqual"} == {"helper"}
    """
    assert sandbox.write({"test_a.py": suite}).run().states == {"test_a.py::TestIt::test_it": "passed"}
