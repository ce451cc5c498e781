package node

import (
	"fmt"
	"os"

	"metropolis.local/metropolis/internal/kubernetes/volumes"
)

// Losetup is the program that the kubelet runs for block volumes. It returns its exit status.
func Losetup() int {
	if err := volumes.Losetup(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "losetup:", err)
		return 1
	}
	return 0
}
