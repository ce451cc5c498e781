package ports

import (
	"net"
	"strconv"
)

// On returns the address of port on host, in the form that dialers and listeners take.
func On(host string, port int) string {
	return net.JoinHostPort(host, strconv.Itoa(port))
}
