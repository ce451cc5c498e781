// Command metroctl manages Metropolis clusters.
package main

import (
	"os"

	"metropolis.local/metropolis/cli"
)

func main() {
	os.Exit(cli.Main())
}
