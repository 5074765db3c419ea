def test_an_unknown_address_has_a_calm_page(client):
    response = client.get("/nowhere")
    assert response.status_code == 404 and "Nothing is here" in response.text
    assert client.submit("/nowhere").status_code == 404
    assert client.get("/static/style.css").status_code == 200
