#!/bin/sh
# PID 1 ignores SIGTERM unless it has a handler, and httpd sets none.
trap 'exit 0' TERM INT
httpd -f -p 8080 -h /www &
echo "demo: serving HTTP on port 8080"
wait $!
