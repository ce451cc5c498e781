package worker

import (
	"errors"
	"os"
	"slices"
	"strings"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/storage"
)

// checkpointFlagsFile has the flags under which the kubelet's checkpoints were written. It does not outlast a
// boot, which ends every container and may change the processors and the memory.
const checkpointFlagsFile = runDir + "/checkpoint-flags"

// clearStaleCheckpoints removes the kubelet's records of which container has which processors and memory, unless
// they were made in this boot under the same policies. It would refuse to start on others.
func clearStaleCheckpoints(extra []string) error {
	deciding := strings.Join(slices.DeleteFunc(slices.Clone(extra), func(arg string) bool {
		name, _, _ := config.SplitFlag(arg)
		return !strings.Contains(name, "reserved") && !strings.HasPrefix(name, "cpu-manager-policy") && name != "memory-manager-policy"
	}), "\n")
	if last, err := os.ReadFile(checkpointFlagsFile); err == nil && string(last) == deciding {
		return nil
	}
	if err := errors.Join(storage.RemoveTree(kubeletRoot+"/cpu_manager_state"), storage.RemoveTree(kubeletRoot+"/memory_manager_state")); err != nil {
		return err
	}
	return storage.WriteDerived(checkpointFlagsFile, []byte(deciding))
}
