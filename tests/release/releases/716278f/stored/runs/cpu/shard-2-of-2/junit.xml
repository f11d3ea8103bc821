<?xml version="1.0" encoding="utf-8"?>
<testsuites generator="kernlane" format="1" run="4c883612774c429c8fca6139ca2340ba" tests="3" failures="1" errors="1" skipped="1" time="0.085">
<testsuite name="cpu shard-2-of-2" tests="3" failures="1" errors="1" skipped="1" time="0.085">
<testcase name="test_answer" classname="tests.test_answer" time="0.014"><properties><property name="nodeid" value="tests/test_answer.py::test_answer"/><property name="kernlane" value="{&quot;id&quot;: &quot;tests/test_answer.py::test_answer&quot;, &quot;state&quot;: &quot;failed&quot;, &quot;seconds&quot;: 0.014, &quot;message&quot;: &quot;assert 41 == 42\n\nE   assert 41 == 42&quot;, &quot;log&quot;: &quot;../shard-1-of-2/attempt-1/gw0.log&quot;}"/></properties><failure message="assert 41 == 42" type="failed">assert 41 == 42

E   assert 41 == 42</failure></testcase>
<testcase name="test_crash_on_a_wrong_answer" classname="tests.test_answer" time="0.055"><properties><property name="nodeid" value="tests/test_answer.py::test_crash_on_a_wrong_answer"/><property name="kernlane" value="{&quot;id&quot;: &quot;tests/test_answer.py::test_crash_on_a_wrong_answer&quot;, &quot;state&quot;: &quot;crashed&quot;, &quot;seconds&quot;: 0.055, &quot;message&quot;: &quot;the test process exited with code 7&quot;, &quot;log&quot;: &quot;../shard-1-of-2/attempt-1/gw0.log&quot;}"/></properties><error message="the test process exited with code 7" type="crashed">the test process exited with code 7</error></testcase>
<testcase name="test_known_failure" classname="tests.test_answer" time="0.016"><properties><property name="nodeid" value="tests/test_answer.py::test_known_failure"/><property name="kernlane" value="{&quot;id&quot;: &quot;tests/test_answer.py::test_known_failure&quot;, &quot;state&quot;: &quot;xfailed&quot;, &quot;seconds&quot;: 0.016, &quot;message&quot;: &quot;known failure until 2999-01-01: https://example.com/issues/1\nassert 41 == 0\n\nE   assert 41 == 0&quot;, &quot;log&quot;: &quot;../shard-1-of-2/attempt-1/gw1.log&quot;}"/></properties><skipped message="known failure until 2999-01-01: https://example.com/issues/1" type="xfailed">known failure until 2999-01-01: https://example.com/issues/1
assert 41 == 0

E   assert 41 == 0</skipped></testcase>
</testsuite>
</testsuites>
