<?xml version="1.0" encoding="utf-8"?>
<testsuites generator="kernlane" format="1" run="f5953ed81f73406283191adbe05ad4e4" tests="1" failures="0" errors="0" skipped="0" time="0.568">
<testsuite name="compile-h100 shard-1-of-1" tests="1" failures="0" errors="0" skipped="0" time="0.568">
<testcase name="test_fill" classname="compile.cases_fill" time="0.568"><properties><property name="nodeid" value="compile/cases_fill.py::test_fill"/></properties></testcase>
</testsuite>
</testsuites>
