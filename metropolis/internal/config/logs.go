package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strings"

	pb "metropolis.local/proto/metropolis/v1"
)

func checkLogs(logs *pb.ClusterSettings_Logs) error {
	return cmp.Or(at("logs.syslog", checkSyslog(logs.GetSyslog())), at("logs.otlp", checkOTLP(logs.GetOtlp())), at("logs.ca", checkCA(logs.GetCa())))
}

func checkSyslog(value string) error {
	address, secure := strings.CutPrefix(value, "tls://")
	switch _, _, err := net.SplitHostPort(address); {
	case value == "":
		return nil
	case strings.Contains(value, "@"):
		return errLoginAtCollector
	case !secure || err != nil:
		return fmt.Errorf("%s is not an address such as tls://logs.example.com:6514", quote(value))
	}
	return checkHost(address)
}

func checkOTLP(value string) error {
	switch {
	case value == "":
		return nil
	case strings.Contains(value, "@"):
		return errLoginAtCollector
	}
	return checkURL(value)
}

var errLoginAtCollector = errors.New("it must not hold a login, since every user can read it")
