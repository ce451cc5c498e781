package cli

import (
	"fmt"
	"os"
	"path/filepath"
)

// imageFile is the disk image's name among metroctl's libraries.
const imageFile = "metropolis.img"

func executable() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", fmt.Errorf("finding metroctl's own path: %w", err)
	}
	return self, nil
}

// libraryPath returns the path of a file that is installed with metroctl.
func libraryPath(name string) (string, error) {
	self, err := executable()
	if err != nil {
		return "", err
	}
	return filepath.Join(filepath.Dir(self), "..", "lib", "metropolis", name), nil
}
