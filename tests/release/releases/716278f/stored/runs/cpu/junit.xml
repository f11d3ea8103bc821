<?xml version="1.0" encoding="utf-8"?>
<testsuites generator="kernlane" format="1" tests="6" failures="1" errors="1" skipped="3" time="0.578">
<testsuite name="cpu" tests="6" failures="1" errors="1" skipped="3" time="0.578">
<testcase name="tests/test_disabled.py" classname="tests.test_disabled" time="0.000"><properties><property name="nodeid" value="tests/test_disabled.py"/></properties><skipped message="disabled: switched off" type="skipped">disabled: switched off</skipped></testcase>
<testcase name="tests/test_needs.py" classname="tests.test_needs" time="0.000"><properties><property name="nodeid" value="tests/test_needs.py"/></properties><skipped message="registered for 1-gpu-h100; registered for inference" type="skipped">registered for 1-gpu-h100; registered for inference</skipped></testcase>
<testcase name="scripts/show.py" classname="scripts.show" time="0.493"><properties><property name="nodeid" value="scripts/show.py"/></properties></testcase>
<testcase name="test_answer" classname="tests.test_answer" time="0.014"><properties><property name="nodeid" value="tests/test_answer.py::test_answer"/></properties><failure message="assert 41 == 42" type="failed">assert 41 == 42

E   assert 41 == 42

kernlane repro /sample/stored/runs/cpu tests/test_answer.py::test_answer</failure></testcase>
<testcase name="test_crash_on_a_wrong_answer" classname="tests.test_answer" time="0.055"><properties><property name="nodeid" value="tests/test_answer.py::test_crash_on_a_wrong_answer"/></properties><error message="the test process exited with code 7" type="crashed">the test process exited with code 7

kernlane repro /sample/stored/runs/cpu tests/test_answer.py::test_crash_on_a_wrong_answer</error></testcase>
<testcase name="test_known_failure" classname="tests.test_answer" time="0.016"><properties><property name="nodeid" value="tests/test_answer.py::test_known_failure"/></properties><skipped message="known failure until 2999-01-01: https://example.com/issues/1" type="xfailed">known failure until 2999-01-01: https://example.com/issues/1
assert 41 == 0

E   assert 41 == 0</skipped></testcase>
</testsuite>
</testsuites>
