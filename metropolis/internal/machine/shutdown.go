package machine

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/storage"
)

// Power is a way for a machine to go down.
type Power string

// Reset erases the node's identity and data, and reboots.
const (
	Reboot   Power = "reboot"
	PowerOff Power = "power off"
	Reset    Power = "reset"
)

// powerFile tells Init what the next SIGTERM means. Without it, that is PowerOff.
const powerFile = storage.RunDir + "/power"

// initialPIDNamespace is the inode number that the kernel gives its own.
const initialPIDNamespace = 0xEFFFFFFC

// OnMetal reports whether this node has a kernel to itself, on hardware or in
// a virtual machine. It is false in namespaces, and anywhere outside a node.
func OnMetal() bool {
	namespace, _ := os.Readlink("/proc/self/ns/pid") // empty on error
	return namespace == fmt.Sprintf("pid:[%d]", initialPIDNamespace) && checkRoot() == nil
}

// RequestPower asks Init to take the machine down, and returns at once. The
// node process then gets SIGTERM, and has 90 seconds to exit.
func RequestPower(action Power) error {
	if !OnMetal() {
		return errors.New("this node shares its kernel with a host, and has no power of its own")
	}
	if err := storage.WriteDerived(powerFile, []byte(action)); err != nil {
		return err
	}
	return unix.Kill(1, unix.SIGTERM)
}
