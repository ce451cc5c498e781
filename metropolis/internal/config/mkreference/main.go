// Command mkreference prints docs/reference/settings.md.
package main

import (
	"fmt"

	"metropolis.local/metropolis/internal/config"
)

func main() { fmt.Print(config.Reference()) }
