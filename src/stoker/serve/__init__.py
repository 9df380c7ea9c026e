"""The HTTP server. It knows a recipe only by the `Service` that its `RecipeSpec` gives."""
