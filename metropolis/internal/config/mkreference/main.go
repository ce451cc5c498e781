// Command mkreference prints docs/reference/settings.md.
package main

import (
	"fmt"
	"log"

	"metropolis.local/metropolis/internal/config"
)

func main() {
	page, err := config.Reference()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(page)
}
