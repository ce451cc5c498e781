// Mkimage puts a boot and a root file system into a disk image.
//
//	mkimage BOOT ROOT IMAGE
package main

import (
	"errors"
	"fmt"
	"os"

	"metropolis.local/metropolis/internal/system/disk"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "mkimage:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 3 {
		return errors.New("usage: mkimage BOOT ROOT IMAGE")
	}
	boot, bootErr := os.ReadFile(args[0])
	root, rootErr := os.ReadFile(args[1])
	if err := errors.Join(bootErr, rootErr); err != nil {
		return err
	}
	image, err := os.OpenFile(args[2], os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(disk.Create(image, boot, root), image.Close())
}
