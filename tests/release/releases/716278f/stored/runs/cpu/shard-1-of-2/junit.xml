<?xml version="1.0" encoding="utf-8"?>
<testsuites generator="kernlane" format="1" run="642b32de5c344258adba8ed5dd42cfda" tests="3" failures="0" errors="0" skipped="2" time="0.493">
<testsuite name="cpu shard-1-of-2" tests="3" failures="0" errors="0" skipped="2" time="0.493">
<testcase name="tests/test_disabled.py" classname="tests.test_disabled" time="0.000"><properties><property name="nodeid" value="tests/test_disabled.py"/><property name="kernlane" value="{&quot;id&quot;: &quot;tests/test_disabled.py&quot;, &quot;state&quot;: &quot;skipped&quot;, &quot;message&quot;: &quot;disabled: switched off&quot;, &quot;log&quot;: &quot;../setup-all/collect-1/pytest.log&quot;}"/></properties><skipped message="disabled: switched off" type="skipped">disabled: switched off</skipped></testcase>
<testcase name="tests/test_needs.py" classname="tests.test_needs" time="0.000"><properties><property name="nodeid" value="tests/test_needs.py"/><property name="kernlane" value="{&quot;id&quot;: &quot;tests/test_needs.py&quot;, &quot;state&quot;: &quot;skipped&quot;, &quot;message&quot;: &quot;registered for 1-gpu-h100; registered for inference&quot;, &quot;log&quot;: &quot;../setup-all/collect-1/pytest.log&quot;}"/></properties><skipped message="registered for 1-gpu-h100; registered for inference" type="skipped">registered for 1-gpu-h100; registered for inference</skipped></testcase>
<testcase name="scripts/show.py" classname="scripts.show" time="0.493"><properties><property name="nodeid" value="scripts/show.py"/></properties></testcase>
</testsuite>
</testsuites>
